"""Linear methods, one for each weight format and checkpoint layout, and loading with them."""
