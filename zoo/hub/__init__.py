"""Models in and out, as transformers, timm and Google store them."""
