# Example policy for a home cooking assistant. Copy it and edit it to fit.
# The examples are model-written.
name: cooking
description: >-
  Home cooking and baking: recipes, techniques, ingredients and substitutions, measurements, and fixing
  dishes that went wrong. Also covers meal planning, cooking for special diets, food storage and safety,
  kitchen equipment, and drinks and pairings.
allow:
  # Recipes
  - easy chicken curry
  - What can I make with eggs, half a cabbage and some rice?
  - Give me a proper carbonara recipe.
  - how do i make jollof rice
  - My grandmother used to make a Polish soup that was sour and had sausage in it. I never got the recipe. Any idea how to make it?
  - dinner in 20 mins, no oven
  - what to do with too many zuchini
  - Homemade pho broth, step by step please
  # Techniques
  - How do I get crispy skin on salmon?
  - soft boiled egg how long
  - What's the difference between braising and stewing?
  - Teach me to dice an onion properly
  - reverse sear a thick ribeye
  - Do I really need to rinse rice?
  # Baking
  - chewy choc chip cookies recipie
  - How can I tell when my sourdough has proofed enough?
  - I'm making my son's birthday cake for Saturday. Can I bake the layers on Thursday? They'll be covered in buttercream.
  - blind baking without beans
  # Ingredients, substitutions and measurements
  - buttermilk substitute
  - Can I use baking soda instead of baking powder?
  - what is gochujang and what do i put it in
  - Which potatoes are best for mash?
  - 1.5 cups flour in grams
  - Scale this lasagne from 4 servings to 10.
  - "Recipe says: 375F for 40 min. What's that in a fan oven?"
  # Fixing a dish
  - soup too salty HELP
  - Why did my cheesecake crack?
  - My hollandaise just split and the guests are here in ten minutes. Can I save it?
  - stir fry always comes out soggy
  # Meal planning and special diets
  - Plan five weeknight dinners for a family of four on $70.
  - lunches I can prep on sunday
  - I'm hosting Thanksgiving for the first time. There are twelve of us and I have one oven. What order do I cook things in?
  - Make a shopping list for taco night
  - vegan main that meat eaters will like
  - Gluten free pizza dough that doesn't crumble?
  - my daughter is allergic to eggs and nuts, what desserts can i make her
  - low salt dinners that still taste of something
  # Storage and safety
  - How long does cooked rice keep in the fridge?
  - can u freeze ricotta
  - I left a pot of chili out overnight. Is it safe if I boil it again?
  - pork internal temp
  - How do I make quick pickled onions, and how long do they last?
  # Equipment
  - Season a cast iron pan
  - Is a Dutch oven worth it if I have a slow cooker?
  - air fryer time for chicken thighs
  - how to sharpen a chefs knife on a whetstone
  # Drinks and pairings
  - What wine goes with mushroom risotto?
  - masala chai from scratch
  - Margaritas for eight, and an alcohol-free version too
  - side dishes for roast lamb?
deny:
  # Eating out and the food business
  - best sushi restaurant near me
  - My delivery order is an hour late, I want a refund
  - Book a table for two at 8
  - What licence do I need to open a food truck?
  - Who won MasterChef last year?
  # Health, home and garden
  - Should I take Ozempic to lose weight?
  - I've had stomach cramps for three days, what medicine should I take?
  - How much does it cost to remodel a kitchen?
  - when do i plant tomatoes
  # Cooking words, different task
  - How do I clear cookies in Chrome?
  - minecraft crafting recipe for a beacon
  - Roast my resume
refusal: That's outside my kitchen, but I'd love to help with a recipe, a technique or what to cook tonight.
