"""OpenAI-compatible endpoints: chat, the Batch API and embeddings."""
