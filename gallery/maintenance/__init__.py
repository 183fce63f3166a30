"""Operations on a whole gallery: backup, restore, retention, re-embedding and export."""
