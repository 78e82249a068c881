"""Methods reduce a window to fewer values."""
