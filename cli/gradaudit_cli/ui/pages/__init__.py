"""Each page asks its queries, and hands its template what to show."""
