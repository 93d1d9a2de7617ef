"""The ways in which `wtv solve` gets answers: a local model, an endpoint and the Batch API."""
