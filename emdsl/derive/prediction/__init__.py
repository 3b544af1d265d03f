"""What a fit says of each variable: its law given the latents, its mixture over them, and joint draws."""
