"""What importers share: indexing, and channels-first operators as `relax.normal_form` reads them."""
