from support.docs import DEFAULT_MODEL_NAME
from support.paths import MODEL_NAME, REPOSITORY_ROOT


def test_agent_example_calls_a_tool_and_refuses_a_poem(project_issuer, banking, capsys):
    program = (REPOSITORY_ROOT / "examples/agent.py").read_text()
    exec(program.replace(DEFAULT_MODEL_NAME, MODEL_NAME), {})
    banking_output, poem_output = capsys.readouterr().out.split("> Write a poem")
    assert 'get_balance({"account": "savings"}) -> The balance of the savings account is $8,300.00.' in banking_output
    assert banking.policy.refusal in poem_output
    assert "->" not in poem_output
