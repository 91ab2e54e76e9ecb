"""Input validation: occlusion, co-registration, image quality and swap detection."""
