"""Users' values and functions: checking, converting, previewing and masking them."""
