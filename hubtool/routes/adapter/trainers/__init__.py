"""What each trainer leaves behind, and what that means. `table.py` lists them."""
