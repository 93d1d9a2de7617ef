"""`wtv steer`: add a direction to a model's states, or ablate one."""
