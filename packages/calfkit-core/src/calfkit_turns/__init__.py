"""One turn of a model, for agents and backends alike.

It needs pydantic-ai and no provider's SDK. Workers and providers import it; core and client do not.
"""
