"""Records in ClickHouse. Only integers and validated names ever enter its SQL."""
