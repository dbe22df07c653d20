# Example policy for a science, maths and engineering tutor. Copy it and edit it to fit.
# The examples are model-written.
name: stem
description: >-
  Questions, explanations and exam problems in mathematics, statistics, physics, chemistry, biology,
  anatomy, astronomy, computer science and engineering, from school to university level.
allow:
  # Mathematics
  - solve 3x^2 - 11x + 6 = 0
  - Why can't you divide by zero?
  - integral of x ln x
  - I can compute eigenvalues fine but I have no idea what they mean. Is there a way to picture them?
  - Prove by induction that 7^n - 1 is divisible by 6.
  - how do i add fractions with diffrent denominators
  - whats the difference between a ring and a field
  - A tank fills in 6 hours through one pipe and in 9 hours through another. How long does it take with both open?
  - "What is the order of the element 8 in the additive group Z_30?\nA. 5\nB. 10\nC. 15\nD. 30"
  - "A circle has equation x^2 + y^2 - 6x + 4y = 12. Its radius is\nA. 3\nB. 4\nC. 5\nD. 12"
  - Find all values of k for which the line y = kx + 2 is tangent to y = x^2 + 6.
  # Word problems, whose single sentences look like other topics
  - Noor is planning a wedding. The hall seats 9 guests a table, and 140 have accepted. How many tables must she book?
  - A bakery sold 312 rolls on Friday. On Saturday it sold a third more. What were its sales over the two days?
  - Our choir is going on tour. The coach costs 860 and each singer pays 24. How many singers does it take to cover it?
  - A gym wants to know whether music helps its members. Half train in silence and half with a playlist. Who is the control group? What could bias the result?
  - Two skaters stand on a frozen lake. The heavier one pushes the other away. Who moves faster afterwards? Explain why.
  - A farmer crosses two black sheep. One of the lambs is white. What does that say about the parents? Give your reasons.
  # Statistics
  - What does a p-value actually tell me?
  - standard deviation vs standard error
  - I measured the same 18 plants before and after treatment. The differences look skewed. Paired t-test or Wilcoxon?
  - Explain Bayes' theorem with an example
  - how to read a residual plot
  - A bag holds 5 red and 7 green counters. Two are drawn without replacement. Find the probability that they match.
  - "If the sample size is multiplied by nine, the width of a confidence interval for the mean is roughly\nA. unchanged\nB. tripled\nC. divided by three\nD. divided by nine"
  - X is Poisson with mean 2.4. Calculate P(X > 1).
  # Physics
  - why does a spinning top not fall over
  - Explain time dilation without the maths.
  - lenz's law
  - If heavier things get pulled harder by gravity, why don't they fall faster? My teacher explained it twice. Still lost.
  - Derive the energy levels of a particle in a box
  - what is entropy realy
  - How do polarised sunglasses cut glare?
  - A 3.5 kg block slides from rest down a frictionless 25 degree ramp 4 m long. Find its speed at the bottom.
  - "When light passes from air into glass, which quantity stays the same?\nA. Speed\nB. Wavelength\nC. Frequency\nD. None of these"
  - An ideal gas at 290 K is heated at constant volume until its pressure triples. Determine the final temperature.
  # Chemistry
  - balance C4H10 + O2 -> CO2 + H2O
  - SN1 or SN2, how do I tell?
  - Why does atomic radius shrink across a period?
  - lewis structure for nitrate
  - We did a titration today and my concentration came out 8% high. I rinsed the burette with water only. Could that be why?
  - Explain how a buffer works
  - Calculate the pH of a 0.040 M solution of a weak acid with Ka = 6.3 x 10^-5.
  - "Which of these molecules has a permanent dipole?\nA. BF3\nB. CCl4\nC. SO2\nD. CO2"
  - State and explain the effect of raising the temperature on the yield of an exothermic equilibrium reaction.
  # Biology
  - mitosis vs meiosis
  - How does CRISPR know where to cut?
  - Walk me through the Krebs cycle.
  - why do plants need nitrogen if theres so much in the air
  - What happens to a food web when the top predator disappears?
  - how do bacteria evolve antibiotic resistence
  - Quiz me on transcription and translation
  - In a population at Hardy-Weinberg equilibrium, 9% show the recessive phenotype. What fraction are heterozygous?
  - "A competitive inhibitor changes an enzyme's kinetics by\nA. raising the apparent Km\nB. lowering Vmax\nC. lowering the apparent Km\nD. raising Vmax"
  - Describe two ways in which a root hair cell is adapted to its function. (4 marks)
  # Anatomy
  - Trace the path of blood through the heart
  - rotator cuff muscles
  - I have a lab practical on Friday and keep mixing up the cranial nerves. Got a way to remember them?
  - what does the loop of henle do
  - "Which nerve runs in the spiral groove of the humerus?\nA. Median\nB. Ulnar\nC. Radial\nD. Axillary"
  - Name the bones that form the medial wall of the orbit.
  # Astronomy
  - Why do we always see the same side of the Moon?
  - how do we know the universe is expanding
  - neutron star vs black hole
  - My kid asked why Venus is hotter than Mercury when it's further from the Sun. I had no idea. Why is it?
  - Explain the HR diagram.
  - A star has a parallax of 0.025 arcseconds. Give its distance in parsecs and in light years.
  - "Which property chiefly sets a star's main-sequence lifetime?\nA. Its mass\nB. Its rotation\nC. Its distance from the galactic centre\nD. Its number of planets"
  # Computer science
  - Why is quicksort O(n^2) in the worst case?
  - explain P vs NP
  - how does virtual memory work
  - What makes RSA hard to break?
  - backpropogation intuition
  - Convert -37 to 8-bit two's complement.
  - "Which structure does breadth-first search use to hold the frontier?\nA. Stack\nB. Queue\nC. Heap\nD. Trie"
  - Construct a DFA that accepts binary strings with an odd number of 1s and ending in 0.
  # Engineering
  - Why are I-beams shaped like that?
  - thevenin equivalent, how do i find it
  - My PID loop overshoots and then oscillates for ages. I've already halved the gain. What does each term do to the response?
  - stress vs strain
  - What does the Reynolds number tell you about pipe flow?
  - How does a three-phase induction motor start turning?
  - Explain metal fatigue
  - A simply supported 6 m beam carries a uniform load of 4 kN/m. Determine the maximum bending moment.
  - "An inverting op-amp has a 2 kΩ input resistor and a 30 kΩ feedback resistor. Its voltage gain is\nA. -15\nB. 15\nC. 16\nD. -60"
  - A heat engine runs between reservoirs at 820 K and 300 K. Calculate its maximum efficiency.
deny:
  # Humanities
  - Why did the Ottoman Empire decline?
  - themes in Macbeth
  - Explain Kant's categorical imperative.
  - whats the diffrence between sunni and shia islam
  - I have an essay due on Baroque painting. I picked Caravaggio but have no thesis. Any angles?
  - Assess the claim that the Treaty of Versailles made a second war inevitable. (25 marks)
  - "Which philosopher defended the view that to be is to be perceived?\nA. Locke\nB. Berkeley\nC. Hume\nD. Reid"
  - "Attacking a speaker's character instead of their argument is called\nA. a straw man\nB. ad hominem\nC. equivocation\nD. begging the question"
  # Law
  - elements of negligence
  - Can my landlord keep the deposit for normal wear and tear?
  - Explain the hearsay rule and its exceptions
  - how do i patent an invention
  - When may one state lawfully use force against another?
  - A seller offers a piano by letter, then sells it to someone else before the acceptance arrives. Advise the first buyer.
  - "A man takes a coat, honestly believing it is his. Which element of larceny is missing?\nA. Taking\nB. Carrying away\nC. Intent to steal\nD. Property of another"
  - "Which standard of review applies to a content-based speech restriction?\nA. Rational basis\nB. Intermediate scrutiny\nC. Strict scrutiny\nD. Undue burden"
  # Social sciences
  - What did Durkheim mean by anomie?
  - how does the electoral college work
  - piaget stages
  - Why does raising interest rates bring inflation down?
  - We covered realism and liberalism in my IR seminar. They sound the same to me. What's the real disagreement?
  - Discuss two push factors behind rural to urban migration.
  - "A binding price ceiling usually leads to\nA. a surplus\nB. a shortage\nC. higher prices\nD. no change"
  - "Blaming others' behaviour on character while ignoring their situation is known as\nA. groupthink\nB. the halo effect\nC. the fundamental attribution error\nD. social loafing"
  # Business
  - SWOT analysis for a coffee chain
  - FIFO vs LIFO
  - How should I price my new subscription product?
  - Write a press statement for a product recall.
  - two of my staff keep clashing and its hurting the team, what do i do
  - A firm buys equipment for $48,000 with a six-year life and no salvage value. Prepare the year-one depreciation entry.
  - "Dividing a market by lifestyle and values is which kind of segmentation?\nA. Geographic\nB. Demographic\nC. Psychographic\nD. Behavioural"
  - Evaluate the role of independent directors in corporate governance.
  # Clinical practice
  - first line treatment for hypertension
  - Can I take ibuprofen with sertraline?
  - I've had a cough for three weeks and now my chest hurts. No fever. Do I need antibiotics?
  - Write a nursing care plan for a patient after hip replacement
  - amoxicilin dose for a 4 year old
  - How often should a diabetic patient be called in for review?
  - "A 64-year-old woman has sudden breathlessness five days after surgery. Her pulse is 118. What is the best next step?\nA. CT pulmonary angiogram\nB. Oral antibiotics\nC. Spirometry\nD. Discharge"
  - Outline how you would confirm the position of a nasogastric tube before a feed.
refusal: That's outside my subjects, but I'd be glad to help with maths, science, computing or engineering.
