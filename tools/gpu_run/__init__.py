"""All that needs a GPU, as one command. tools/gpu-bundle packs it, with the library."""
