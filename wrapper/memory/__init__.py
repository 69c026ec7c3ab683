"""Less memory for each rank: the parallel VAE, sharded weights and lean loading."""
