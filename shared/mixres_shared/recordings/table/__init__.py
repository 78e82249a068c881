"""Reading a table of samples: its layout, its columns and its clock."""
