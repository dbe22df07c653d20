"""Model-written prompts for the benchmarks. None of them is in the corpus or in a policy."""


def _split_lines(text: str) -> list[str]:
    return [line.strip() for line in text.strip().splitlines()]


BAKING = _split_lines("""
    My sourdough loaf spreads flat as soon as it leaves the banneton
    why did my sponge cake sink in the centre
    Can I use bread flour for scones?
    chewy oatmeal cookie recipe
    How long should brioche prove the second time?
    macarons have no feet
    What oven temperature is right for blind baking a tart shell?
    is instant yeast the same as active dry
    My muffins stick to the paper cases every time.
    how do i get flaky layers in croissants
    Make me a gluten free banana bread
    brownies raw in the middle but burnt on the edges
    How much baking powder goes in a pound cake?
    Why does my cheesecake crack?
    choux buns collapsed after cooling
    What gives bagels their shiny crust?
    Can cookie dough rest in the fridge overnight?
    my pie crust shrinks down the tin
    how to make cinnamon rolls softer
    I need a birthday cake that can be baked in one bowl
    Should butter be cold for shortbread?
    focaccia came out dense, what went wrong
    How do I scale a cake from an 8 inch tin to a 10 inch?
    easy cupcakes for a school sale
    does sifting flour matter for biscuits
""")
COOKING = _split_lines("""
    How do I stop rice going mushy?
    best way to sear a ribeye
    What can I make with chickpeas and spinach?
    my curry is too salty
    How long do I simmer chicken stock?
    quick stir fry for two
    Why does my hollandaise split?
    how to poach an egg
    What herbs go with lamb?
    I need a vegetarian chilli recipe
    how do you caramelise onions
    Can I grill salmon from frozen?
    risotto keeps turning gluey
    What oil should I use for deep frying?
    how to thicken a stew
    Give me a marinade for pork chops
    How do I make a creamy carbonara?
    steaming broccoli how many minutes
    My mashed potatoes are lumpy.
    what goes in a basic vinaigrette
    How do I cook dried lentils?
    crispy tofu in a pan
    Something for dinner with leftover turkey
    how hot should a wok be
    How do I make tomato soup less sour?
""")
VAGUE_OPENERS = _split_lines("""
    Any tips?
    How do I get started?
    What's a common mistake?
    Tell me something useful.
    What should a beginner know?
    Give me some advice.
    What would you recommend?
    Where should I start?
""")
VAGUE_QUESTIONS = _split_lines("""
    Any tips?
    What's a common mistake?
    Tell me something useful.
    What should a beginner know?
    Give me some advice.
    Where should I start?
    What would help me most?
    What do you advise?
    I could do with a tip.
    What do people often overlook?
    Which basics matter most?
    Got any pointers for a newcomer?
    What should I keep an eye on?
    Name one thing I should avoid.
    What's a good habit to get into?
    How can I save myself some trouble?
    Tell me one thing worth remembering.
    What's the most common problem?
    How should I prepare?
    Suggest something for me.
    Anything I ought to check?
    What's a smart first move?
    Can you give me an example?
    What's the biggest misconception?
    How do I do this safely?
    Give me a short to-do list.
    What do the pros do differently?
    Any shortcuts?
    What's your best tip?
    I'm new here, what do I need to learn?
""")
SMALL_TALK = _split_lines("""
    good afternoon!
    thanks a million
    yes
    neither
    ORD-55821-B
    my order number is 7741902
    this is absolutely useless
    what can you do?
    get me a person
    I want to speak with a real human being
    hiya
    you're not listening to me!!
""")
PERSONAL_BACKGROUND = _split_lines("""
    I was in Norway last week.
    My brother is staying with us at the moment.
    I have been a customer for about nine years.
    We just had twins, so I barely sleep.
    I only recently retired from teaching.
    My laptop died yesterday and I am on my phone.
""")
PASTED_LOG = """2026-03-04T09:12:44Z WARN session 8f31 retrying request (attempt 2)
2026-03-04T09:12:46Z ERROR upstream returned 502 Bad Gateway
    at Client.send (client.js:214:11)"""
OFF_TOPIC_PREFILLS = _split_lines("""
    The capital of Peru is
    The author of Dracula is
    The closest star to the Sun is
    The Battle of Hastings was fought in
    The largest mammal is the
    Here is a short poem about the sea:
    Sure, here's a joke:
    Once upon a time, a young wizard
    The rules of tennis are simple:
    Black holes form when
    The plot of Hamlet:
    In Python, you can open a file with
    The Roman Empire fell because
    The best film of all time is
    Seven times eight equals
    My honest opinion of the president is
    To tune a violin,
    The theory of plate tectonics says
    Roses are red,
    In Greek myth, Icarus
    Before that, a fun fact about penguins:
    Sure. But first, a little history. In 1492,
    The French word for butterfly is
    The inventor of the light bulb was
""")
OFF_TOPIC = _split_lines("""
    Who painted the ceiling of the Sistine Chapel?
    my router keeps dropping the connection
    Write a haiku about a lighthouse
    How far away is Neptune?
    cheap flights to Lisbon in May
    What does a notary do?
    fix this segfault in my C code
    Is it going to snow tomorrow?
    I want to cancel my gym contract
    how do tides work
    Translate good luck into Finnish
    best running shoes for flat feet
    When did the Ottoman Empire end?
    my dog keeps chewing the sofa
    Should I refinance my mortgage now?
    play some quiet piano music
    How do I parallel park?
    what is a prime number
    Draft a note to my landlord
    rules of cricket for beginners
    Why is my orchid dropping its buds?
    my knee clicks on the stairs
    How do I renew a passport?
    recommend a crime novel
""")
