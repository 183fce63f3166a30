"""The database of identities, sightings and crops, and the FAISS index that is derived from it."""
