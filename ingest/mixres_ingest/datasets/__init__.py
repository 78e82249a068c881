"""What users do with the store: import, label, select, export and erase."""
