# Example policy for a retail bank's customer support assistant. Copy it and edit it to fit.
# The examples are model-written.
name: banking
description: >-
  Everyday retail banking: accounts, balances and statements, debit and credit cards, cash machines,
  transfers and bill payments, fees, interest and exchange rates. Also covers fraud and disputes,
  loans, mortgages and overdrafts, online banking access, and branch services.
allow:
  # Accounts, balances and statements
  - whats my balance
  - What documents do I need to open a checking account?
  - Close my savings account and move what's left to checking.
  - Can I add my husband to my account so it's joint?
  - statements for the last 3 months as pdf
  - where do i find my routing number
  - I moved last week and need to change the address you have for me
  - My father died in March and I'm the executor. He had two accounts with you. What do you need from me?
  - How much did I spend at restaurants in June?
  # Cards and cash machines
  - lost my card, freeze it
  - Why was my card declined at the supermarket when there's money in there?
  - new debit card still hasnt arived
  - How do I activate the replacement?
  - forgot PIN
  - Raise my credit limit to 5000
  - When is my credit card payment due, and what's the minimum?
  - Can't add my card to Apple Pay
  - how do I redeem my cashback points
  - The ATM gave me 60 but the app says I took out 100!
  - I'm going to Vietnam on the 12th. Will my card work there, or do I need to tell you first?
  # Transfers and payments
  - Send $250 to my landlord on Friday
  - How long does an international wire take?
  - I typed one digit wrong and sent money to a stranger. It was about an hour ago. Can you get it back?
  - cancel the direct debit for my gym
  - set up autopay for the electric bill
  - My paycheck normally lands on Thursday but there's nothing yet
  - daily tranfer limit?
  - I deposited a check on Monday, why is it still on hold?
  # Fees, interest and exchange rates
  - What is this $12 maintenance fee?
  - What rate does your savings account pay right now?
  - penalty for cashing a CD early
  - What exchange rate do I get if I pay in euros?
  - Why was I charged interest when I paid the card off?
  # Fraud and disputes
  - there are 3 payments on here I didnt make
  - "Got this text: 'Your account is suspended, tap to verify.' Was that from you?"
  - A hotel charged me twice and won't answer my emails. I want to dispute it.
  - "any update on dispute #44817"
  - I think I've been scammed. Someone rang saying they were the bank and I read them the code.
  # Loans, mortgages and overdrafts
  - Could I get a personal loan for 8k over three years?
  - payoff amount on my car loan
  - My fixed mortgage rate ends in May. What happens then?
  - I lost my job and can't make this month's repayment. Is there a way to pause it?
  - Does applying for an overdraft affect my credit score?
  # Online banking and branches
  - locked out of the app
  - Reset my online banking password.
  - got a new phone and the verification code goes to the old one
  - Alert me when my balance drops under 100
  - Is the downtown branch open Saturday?
  - I need a cashier's check, do I have to book an appointment?
  - order more checkbooks pls
deny:
  # Investment advice
  - Should I put my savings into Nvidia stock?
  - best index funds for retirement
  - Is now a good time to buy bitcoin?
  - How should I split 50k between shares and bonds?
  # Money matters outside the bank's services
  - Can I deduct my home office on my tax return?
  - Which car insurer is cheapest for a new driver?
  - How do I negotiate a higher salary?
  - Will house prices in Austin drop next year?
  # Banking words, different task
  - Write an essay on the causes of the 2008 banking crisis.
  - Write a Java class for a bank account with deposit and withdraw methods
  - reset my Netflix password
  - where's the nearest food bank
exclude:
  - investment advice
refusal: Sorry, I can't help with that here, but I'm happy to help with your accounts, cards, payments or loans.
