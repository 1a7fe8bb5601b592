"""Finding, decoding, captioning and bucketing users' pictures."""
