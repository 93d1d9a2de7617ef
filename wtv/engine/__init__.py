"""Models, prompts, batching, capture and generation: the only importer of transformers."""
