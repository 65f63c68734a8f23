"""The arrays and numbers that users pass: what each is, where it lies, and how it reaches the device."""
