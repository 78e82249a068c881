"""From a source's samples to summaries in the spool, with one feed for each stream."""
