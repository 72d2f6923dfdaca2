"""What every stage of a call uses: argument trees, call metadata and marks for tracers."""
