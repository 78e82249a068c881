"""The store: Delta tables, and the small files beside them, in a folder or on S3."""
