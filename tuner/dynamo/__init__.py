"""`tilewright.compile` and the back end of `torch.compile`, which serve the graphs that Dynamo traces."""
