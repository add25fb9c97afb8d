"""From torch functions to programs: tracing, and one small lowering for each ATen operator."""
