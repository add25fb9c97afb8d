"""The search loop, the strategy that picks candidates, and the time budget."""
