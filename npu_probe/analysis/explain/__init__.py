"""The last stage: from outcomes and findings to culprits, gaps and coverage."""
