"""One reader: from its share of the records to decoded columns, with its state and its threads."""
