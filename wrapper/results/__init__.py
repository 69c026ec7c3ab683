"""What comes out: files with their records, and the folder that holds them."""
