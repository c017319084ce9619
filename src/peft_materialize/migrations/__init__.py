"""Reading what older releases stored, a file for each format. Nothing else knows of them."""
