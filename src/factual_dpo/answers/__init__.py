"""Questions, the answers that a model gives to them, and how those are judged. Every command goes through here."""
