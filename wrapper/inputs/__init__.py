"""What users hand in: prompt files, pictures, videos and weights."""
