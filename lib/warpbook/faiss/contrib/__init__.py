"""Of Faiss's extras, `torch_utils`."""
