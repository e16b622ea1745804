"""Finding, describing and copying tensors."""
