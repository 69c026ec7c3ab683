"""From files to a pipeline on the host: a checkpoint in any form, and LoRAs."""
