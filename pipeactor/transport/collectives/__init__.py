"""Operations that several ranks take part in, and `Group`, which offers them to users."""
