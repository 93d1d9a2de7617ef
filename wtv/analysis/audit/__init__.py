"""The statistics of an audit: from what a model has scored and written to a verdict."""
