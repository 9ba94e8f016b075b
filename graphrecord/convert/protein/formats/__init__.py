"""File format readers. Every structure reader returns an AtomTable."""

INVALID_FILE_ADVICE = "Correct the file, or remove it from the inputs."
