"""Code that is copied into releases. It runs on users' machines, so it never imports hubtool."""
