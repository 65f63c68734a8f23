"""What a kernel's author uses to look inside one call. Each tool works on copies of the arguments."""
