"""GAT's transformers (Hyun et al., 2025), with the supervision of CAT (Hyun et al., 2026)."""
