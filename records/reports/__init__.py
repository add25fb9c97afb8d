"""Tables, comparisons and the HTML report that users inspect records with."""
