"""Makes a saved model: captures its graphs, gives their steps kernels, checks them and writes the folder."""
