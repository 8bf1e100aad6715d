"""Adversarial losses, regularisers and augmentation."""
