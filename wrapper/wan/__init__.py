"""Wan, with VACE and Animate."""
