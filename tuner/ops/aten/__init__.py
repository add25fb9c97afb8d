"""This package turns torch functions into programs. It traces them, and has a small lowering for each ATen operator."""
