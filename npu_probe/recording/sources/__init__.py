"""The sources of records. Each watches one kind of call, and hands its records to the `Recorder`."""
