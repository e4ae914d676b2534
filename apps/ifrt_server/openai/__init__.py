"""OpenAI's routes for chat and for embeddings."""
