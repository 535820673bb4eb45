"""The dump format, its writer and its reader."""
