# Original, varied text on which `fp8conv verify --logits` compares two language models.
- text: |
    A refrigerator does not make cold; it moves heat. Inside its pipes runs a fluid chosen because it boils at a very low temperature. When that fluid passes through a narrow valve into the coils behind the food compartment, its pressure drops and it evaporates, drawing warmth from the surrounding air. A compressor then squeezes the vapour until it is hotter than the kitchen, so that the heat flows out through a second set of coils and the fluid condenses again. This is why leaving the door open will never cool a room. Everything taken from the front is returned at the back, together with the energy used by the motor, and the kitchen ends up slightly warmer than before.
- messages:
  - role: user
    content: |-
      A jacket costs $80. It is reduced by 25%, and then 10% tax is added. What do I pay?
  - role: assistant
    content: |-
      The discount is 80 × 0.25 = $20, so the sale price is $60. The tax is 60 × 0.10 = $6. You pay **$66**.
  - role: user
    content: |-
      Would it be cheaper if they added the tax first?
  - role: assistant
    content: |-
      No. With tax first, 80 × 1.10 = 88, and then 88 × 0.75 = 66. Both steps are multiplications, so their order makes no difference.
- text: |
    def merge_intervals(intervals):
        """Return sorted intervals with all overlaps joined."""
        merged = []
        for start, end in sorted(intervals):
            if end < start:
                raise ValueError(f"invalid interval: {start}, {end}")
            if merged and start <= merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], end)
            else:
                merged.append([start, end])
        return [tuple(pair) for pair in merged]

    assert merge_intervals([(5, 8), (1, 3), (2, 4)]) == [(1, 4), (5, 8)]
- text: |
    Le samedi matin, le marché s'installe sur la place avant le lever du soleil. Les maraîchers déchargent leurs cageots en silence, tandis que le café du coin sert ses premiers clients. Vers dix heures, on ne peut presque plus avancer entre les étals. Les habitués savent pourtant qu'il vaut mieux attendre midi : les prix baissent, et le fromager a enfin le temps de raconter d'où viennent ses produits.
- text: |
    The ferry was late, and by the time it reached the island the only shop had closed. She carried her suitcase up the hill, changing hands at every lamppost, and found the key under the blue flowerpot where her aunt had always kept it. The house smelled of salt and old newspapers. Somebody had wound the clock.

    She stood in the hall for a while, listening to it. Then she noticed the loaf on the kitchen table, still faintly warm, and the note tucked beneath it. "The boiler needs a kick on the left side," it said. "Come next door when you are ready, and not before." She read it twice, took off her wet coat, and went to kick the boiler.
- text: |
    The city council voted seven to four on Tuesday to replace the eastern river bridge, ending a dispute that has lasted almost a decade. Construction is expected to begin next spring and to cost about $48 million, two thirds of which will come from a regional transport fund. Engineers imposed a weight limit on the crossing last year after finding corrosion in three of its supports, forcing buses to make a twenty-minute detour. Shop owners on the east bank said they welcomed the decision but feared losing customers during the work. A spokesperson for the council said that a temporary footbridge would remain open throughout, and that a compensation scheme would be discussed in November.
- messages:
  - role: user
    content: |-
      I keep agreeing to extra work and then missing my own deadlines. Any advice?
  - role: assistant
    content: |-
      Stop answering on the spot. Say that you will check your schedule and reply after lunch, then look at what the new task would push aside.
  - role: user
    content: |-
      What if it's my manager asking?
  - role: assistant
    content: |-
      Let your manager make the choice. You could say, "I can do this by Thursday if the report moves to Monday. Which matters more?" That is helpful, and it makes the cost visible. Confirm the answer in a short email so that you both remember it the same way.
- text: |
    #include <stddef.h>

    /* Index of the first element that is not less than key. */
    size_t lower_bound(const int *values, size_t count, int key)
    {
        size_t low = 0, high = count;
        while (low < high) {
            size_t mid = low + (high - low) / 2;
            if (values[mid] < key)
                low = mid + 1;
            else
                high = mid;
        }
        return low;
    }
- text: |
    小区门口有一家修鞋的小店，店主每天早上七点开门。他话不多，却记得每一位顾客的鞋。下雨的时候，他会在门外放几把旧伞，谁需要就拿去用。奇怪的是，这些年来伞不但没有少，反而越来越多了。
- text: |
    7. Termination. (a) Either party may terminate this Agreement by giving the other not less than sixty (60) days' written notice. (b) If the Supplier fails to deliver conforming Goods on three occasions within any period of twelve months, the Customer may terminate immediately and recover any amount paid in advance. (c) Termination shall not affect rights that accrued before the date on which it takes effect. (d) Within fourteen days after that date, each party shall return all drawings, samples and records belonging to the other, except for one copy that may be retained where required by law. The obligations of confidentiality in clause 5 shall continue for a further three years.
- text: |
    Inventory at the End of Autumn

    One ladder, leaning where the pears have been.
    One glove, its fingers stiff with last week's clay.
    A barrel with the weather gathered in,
    and half an hour less of every day.

    Nine jars of something amber on the shelf,
    their labels written in a hopeful hand.
    A gate that has been talking to itself
    since all the geese went over, leaving land.

    And underneath the frost, in crooked rows,
    the bulbs I buried, forty, more or less,
    each folded round the only thing it knows.
    I cannot count them now. I have to guess.
- messages:
  - role: user
    content: |-
      Why is `names` None after I write `names = names.sort()` in Python?
  - role: assistant
    content: |-
      `list.sort()` sorts the list in place and returns `None`, which you then assign to the variable. Either call `names.sort()` on its own or write `names = sorted(names)`.
  - role: user
    content: |-
      And how do I ignore upper and lower case?
  - role: assistant
    content: |-
      Pass a key function:

      ```python
      names = sorted(names, key=str.casefold)
      ```

      The key is used only for comparison, so the strings keep their original spelling.
- text: |
    -- Library members with more than two overdue books
    SELECT m.id, m.card_number, COUNT(*) AS overdue,
           MIN(l.due_date) AS oldest_due
    FROM members AS m
    JOIN loans AS l ON l.member_id = m.id
    WHERE l.returned_at IS NULL
      AND l.due_date < CURRENT_DATE
    GROUP BY m.id, m.card_number
    HAVING COUNT(*) > 2
    ORDER BY overdue DESC, oldest_due
    LIMIT 50;
- text: |
    Lakes in temperate regions turn over twice a year, and the reason lies in an oddity of water: it is densest at about four degrees Celsius rather than at its freezing point. In summer, a warm upper layer floats on the cold depths, and the two hardly mix. Bacteria decomposing dead algae gradually consume the oxygen near the bottom. As autumn cools the surface, the difference in density disappears, and an ordinary wind is enough to stir the entire basin. Oxygen travels down while phosphorus and nitrogen come up. Ice then seals the lake until spring, when the process repeats and often triggers a bloom of plankton. Longer summers delay the mixing, leaving cold-water fish with less room to breathe.
- messages:
  - role: user
    content: |-
      The leaves on my houseplant are turning yellow. I water it every day, so I don't understand what is wrong.
  - role: assistant
    content: |-
      Daily watering is probably the cause. Roots need air as well as moisture, and in constantly wet soil they begin to rot. Does the pot have a drainage hole, and do the yellow leaves feel soft or crisp?
  - role: user
    content: |-
      Soft, mostly near the bottom. There's no hole. It's a decorative ceramic pot.
  - role: assistant
    content: |-
      That does point to too much water. Here is what I would do:

      1. Slide the plant out and look at the roots. Healthy ones are pale and firm.
      2. Trim any that are brown and mushy, using clean scissors.
      3. Repot it in fresh mix in a plastic pot with holes, which can sit inside the ceramic one.
      4. Water only when the top few centimetres feel dry, and pour away whatever drains out.
  - role: user
    content: |-
      Should I give it some fertiliser to help it recover?
  - role: assistant
    content: |-
      Not yet. Damaged roots are easily burned, so wait until you see new growth, usually after a month or so. The yellow leaves will not turn green again and can be removed. Judge its progress by the young leaves instead.
- text: |
    Before the railways, nearly every town kept its own time. Noon was the moment when the sun stood highest, and it mattered little that a market fifty miles to the west reached that moment several minutes later. No traveller moved quickly enough to notice. Trains changed this within a generation. Timetables became confusing, connections were missed, and on single tracks a disagreement between two watches could be fatal. The companies responded by adopting one standard along each line, eventually distributing it by telegraph. Many communities resented the intrusion, and some public clocks carried two minute hands for years. Governments were slower still, generally passing laws only after most people had already adjusted their habits.
- text: |
    Зимой в нашем городе темнеет рано, и после работы многие заходят в библиотеку. Одни читают газеты, другие играют в шахматы или просто греются у окна. В прошлом году здесь открыли мастерскую, где можно бесплатно починить старую книгу. Желающих оказалось так много, что теперь приходится записываться заранее.
- text: |
    #!/bin/sh
    # Print the number of lines in each CSV file of a folder.
    set -eu
    folder=${1:-.}
    total=0
    for file in "$folder"/*.csv; do
        [ -f "$file" ] || continue
        lines=$(wc -l < "$file")
        printf '%8d  %s\n' "$lines" "$(basename "$file")"
        total=$((total + lines))
    done
    printf '%8d  total\n' "$total"
- text: |
    How to repair a punctured bicycle tube

    1. Remove the wheel and let out any remaining air.
    2. Work one edge of the tyre over the rim with two plastic levers, then pull out the tube.
    3. Inflate it slightly and listen for the leak. If you hear nothing, hold it under water and watch for bubbles.
    4. Dry the area, roughen it with sandpaper, and spread a thin layer of cement.
    5. Wait until the cement looks dull before pressing the patch on firmly.
    6. Check the inside of the tyre for glass or thorns.
    7. Refit everything, making sure that the tube is not pinched, and test the brakes before riding away.
- text: |
    Suppose that a disease affects one person in a thousand and that a test for it gives the right answer ninety-nine times out of a hundred. You take the test during a routine examination, and the result is positive. How worried should you be? Most people feel that the chance of being ill must be close to ninety-nine percent, but counting tells a different story.

    Imagine a hundred thousand people taking the same test. About a hundred of them have the disease, and the test catches ninety-nine. The rest are healthy, yet one percent of them, nearly a thousand people, receive a positive result anyway. Of all those who are sent home with bad news, only about one in eleven is actually sick. The test has not failed: it has raised the probability ninety-fold. It simply started from a very small number.

    The same reasoning applies to fraud alerts, airport scanners and smoke detectors. Whenever the thing being sought is rare, false alarms can easily outnumber real ones, even when the instrument is excellent. That is why screening programmes follow a cheap first test with a more careful second one, and why a doctor interprets a result differently when the patient already has symptoms. Evidence adjusts what we believed before; it does not replace it.
- text: |
    export class RecentCache {
      #entries = new Map();

      constructor(capacity = 100) {
        if (!Number.isInteger(capacity) || capacity < 1) {
          throw new RangeError("capacity must be a positive integer");
        }
        this.capacity = capacity;
      }

      get(key) {
        if (!this.#entries.has(key)) return undefined;
        const value = this.#entries.get(key);
        // Reinsert so that this key becomes the newest.
        this.#entries.delete(key);
        this.#entries.set(key, value);
        return value;
      }

      set(key, value) {
        this.#entries.delete(key);
        this.#entries.set(key, value);
        if (this.#entries.size > this.capacity) {
          const [oldest] = this.#entries.keys();
          this.#entries.delete(oldest);
        }
        return this;
      }
    }
- messages:
  - role: user
    content: |-
      One pipe fills a tank in 6 hours and another fills it in 4 hours. How long do they take together? I got 5 hours, but the book disagrees.
  - role: assistant
    content: |-
      Five is the average of the two times, but two pipes must be faster than either alone. Add their rates instead.

      The first fills 1/6 of the tank per hour and the second fills 1/4.
      Together: 1/6 + 1/4 = 2/12 + 3/12 = 5/12 of the tank per hour.
      The time is therefore 12/5 = 2.4 hours, or 2 hours and 24 minutes.
  - role: user
    content: |-
      The next part adds a drain that empties a full tank in 12 hours. Do I subtract it?
  - role: assistant
    content: |-
      Exactly. The net rate is 5/12 - 1/12 = 4/12 = 1/3 of the tank per hour, so filling takes **3 hours**.
  - role: user
    content: |-
      How can I check that?
  - role: assistant
    content: |-
      Choose a convenient size, say 120 litres. The pipes supply 20 and 30 litres per hour, and the drain removes 10. That leaves 40 litres per hour, and 120 / 40 = 3.
- text: |
    The night baker had worked alone for eleven years and did not want an apprentice. He said so to the owner, and when the boy arrived at three on Monday morning he said so to the boy.

    "That's all right," the boy answered. "I didn't want to be one."

    They got along well after that. For the first month the boy was allowed only to weigh flour and scrub trays. In the second he shaped rolls, which the baker reshaped without comment. Neither of them turned on the radio. Around five, when the first batch was in the oven, they would prop open the alley door and stand with their coffee, watching the steam drift up past the fire escape while the delivery vans began to cough in the next street.

    One morning in February the baker slipped on the ice outside his flat and spent six hours in a hospital corridor, thinking about the dough. He took a taxi straight to the shop with his wrist in plaster. There was a queue at the counter, and the shelves behind it were full. He bought a loaf like any other customer, carried it outside, and broke it against his knee. It needed a little more salt. He ate almost half of it there on the pavement before going round to the back to say so.
- text: |
    Cuando llegamos al pueblo, ya había dejado de llover y las calles olían a tierra mojada. Preguntamos por la casa de mi abuela, pero nadie recordaba el número; todos la conocían como la casa del limonero. La encontramos al final de una cuesta, más pequeña de lo que yo imaginaba. Una vecina nos trajo la llave y, sin preguntar si teníamos hambre, volvió a los diez minutos con una tortilla y medio pan. Esa noche cenamos en el patio y decidimos que todavía no íbamos a venderla. Habría que arreglar el tejado, cambiar las ventanas y pintar todas las habitaciones, pero el árbol seguía dando fruta como si nunca nos hubiéramos ido.
- text: |
    To: All department heads
    Subject: Third-quarter results and spending for the rest of the year

    Revenue for the quarter came to $12.4 million, an increase of 6 percent on the same period last year. Most of the growth came from maintenance contracts, while sales of new equipment were broadly flat. Gross margin fell from 38 to 35 percent, reflecting higher freight charges and the cost of replacing a faulty batch of pumps in August.

    Our main concern is cash. Customers now take an average of fifty-two days to pay, compared with forty-one a year ago, and inventory has risen for the third quarter in a row. We remain comfortably within our borrowing limit, but the board has asked us to reverse both trends before approving the new warehouse.

    Please review your open purchase orders by Friday and identify anything that can reasonably wait until January. Safety inspections, training already booked and offers already made to job candidates are not affected. Account managers will receive a list of overdue invoices tomorrow and should telephone the ten largest customers personally. If you believe that a delay would cost more than it saves, send the finance team a short explanation with your figures. We would rather hear an objection now than discover a problem in December.
- text: |
    use std::collections::HashMap;
    use std::io::{self, BufRead};

    /// Prints the ten most frequent words on standard input.
    fn main() -> io::Result<()> {
        let mut counts: HashMap<String, usize> = HashMap::new();
        for line in io::stdin().lock().lines() {
            let line = line?;
            for word in line.split(|c: char| !c.is_alphabetic()) {
                if !word.is_empty() {
                    *counts.entry(word.to_lowercase()).or_default() += 1;
                }
            }
        }

        let mut ranked: Vec<_> = counts.into_iter().collect();
        ranked.sort_by(|a, b| b.1.cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
        for (word, count) in ranked.iter().take(10) {
            println!("{count:>6} {word}");
        }
        Ok(())
    }
- text: |
    A star spends most of its life in a kind of stalemate. Gravity pulls its material inward, while the pressure of hot gas pushes outward, and nuclear fusion in the core replaces the energy that leaks away as light. The arrangement regulates itself. If the core contracts a little, it heats up, fusion accelerates, and the extra pressure makes it expand again.

    One might expect larger stars to last longer, since they begin with more fuel. In fact the opposite is true. A star ten times as massive as the Sun shines thousands of times more brightly and exhausts its hydrogen in a few tens of millions of years. A dim red dwarf, by contrast, may continue for far longer than the present age of the universe.

    Mass also determines the ending. A modest star swells into a giant, sheds its outer layers and leaves behind a slowly cooling remnant about the size of the Earth. A heavy one fuses progressively heavier elements until its centre is made of iron, from which fusion can extract no further energy. The core then collapses in less than a second. The resulting explosion scatters oxygen, silicon and calcium into the surrounding gas, where they may eventually become part of new planets, and occasionally of creatures able to wonder where it all came from.
- messages:
  - role: user
    content: |-
      My query should list every customer with their number of paid orders, but customers with none are missing. I already use a LEFT JOIN.
  - role: assistant
    content: |-
      Do you have a condition such as `WHERE o.status = 'paid'`? For a customer without orders, that column is NULL, so the filter discards the row. Move the condition into the join:

      ```sql
      SELECT c.id, COUNT(o.id) AS paid_orders
      FROM customers AS c
      LEFT JOIN orders AS o
        ON o.customer_id = c.id AND o.status = 'paid'
      GROUP BY c.id;
      ```
  - role: user
    content: |-
      That was it. They show up now, but with a count of 1 instead of 0. I kept my COUNT(*).
  - role: assistant
    content: |-
      `COUNT(*)` counts rows, and the left join produces one row even when nothing matches. `COUNT(o.id)` counts only values that are not NULL, which gives the zero you want.
  - role: user
    content: |-
      Will it be slow with a few million orders?
  - role: assistant
    content: |-
      It should be manageable with an index on `orders (customer_id, status)`. Run `EXPLAIN` before and after creating it to see whether the planner uses it. Since you are reading every customer, a single full scan may also be a perfectly reasonable plan.
- text: |
    For much of recorded history, moving grain over land was ruinously expensive. The animals that pulled a cart had to eat, and on a long journey they consumed a large share of the value of the load. Water offered the only real escape from this arithmetic. A single horse walking beside a canal could draw many times what it could manage on a muddy road, and a sailing ship needed no fodder at all. It is no accident that the largest ancient cities stood on rivers or within easy reach of a harbour.

    The consequences were political as well as economic. An inland province might starve while its neighbour, across a range of hills, enjoyed a surplus. Rulers therefore built granaries, dredged channels and watched the price of bread as anxiously as they watched their borders. Taxes were often collected in kind, and the officials who measured the sacks were among the most disliked people in the countryside.

    Historians reconstruct this trade from scattered evidence: customs registers, shipwrecks, broken storage jars and the account books of monasteries. Such sources favour large institutions and say little about the peasant who sold a few baskets at the weekly market. Even so, they show prices in distant towns gradually beginning to rise and fall together, one of the clearest signs that separate regions were becoming a single economy.
- text: |
    {
      "order_id": "A-20417",
      "status": "shipped",
      "created_at": "2023-09-18T14:05:32Z",
      "currency": "EUR",
      "items": [
        {"sku": "MUG-BLU", "title": "Stoneware mug", "quantity": 4, "unit_price": 8.5},
        {"sku": "TEA-GRN", "title": "Green tea, loose leaf", "quantity": 2, "unit_price": 6.25},
        {"sku": "TRY-OAK", "title": "Oak serving tray", "quantity": 1, "unit_price": 24.0}
      ],
      "shipping": {
        "method": "standard",
        "cost": 4.5,
        "signature_required": false,
        "instructions": "Leave in the porch if nobody answers."
      },
      "coupon": null,
      "total": 75.0
    }
- text: |
    تقع القرية بين الجبل والبحر، ويعمل معظم سكانها في الزراعة وصيد السمك. في فصل الخريف تجتمع العائلات لقطف الزيتون، فيبدأ العمل مع شروق الشمس ولا ينتهي إلا عند المساء. وبعد ذلك يحمل الشباب المحصول إلى المعصرة، بينما ينتظر الأطفال الخبز الساخن ليتذوقوا أول زيت في الموسم.
- text: |
    Red lentil soup for four

    Chop a large onion, two carrots and a stick of celery into small pieces. Warm three tablespoons of olive oil in a heavy pan and cook the vegetables gently with a pinch of salt for ten minutes, until they are soft but not brown. Add two crushed cloves of garlic, a teaspoon of ground cumin and a spoonful of tomato paste, and stir for another minute.

    Rinse 250 grams of red lentils until the water runs almost clear. Tip them into the pan with a litre and a quarter of stock, bring everything to the boil, and skim off any foam. Lower the heat and simmer, partly covered, for about twenty-five minutes. Stir occasionally, because lentils like to settle on the bottom and burn while you are looking elsewhere.

    When they have collapsed, blend half of the soup and return it to the pan. Now taste it. If it seems flat, try the juice of half a lemon before reaching for more salt. Serve with yoghurt, black pepper and toasted bread. Leftovers will keep for three days in the refrigerator and thicken considerably overnight, so loosen them with a little water as you reheat them. The soup also freezes well, provided that you leave some space at the top of the container.
- messages:
  - role: user
    content: |-
      Can you make this sound friendlier? "Your dog barks all day and I can't work. Do something about it." It's for my neighbour.
  - role: assistant
    content: |-
      Here is a gentler version:

      "Hello! You may not know this, since it happens while you're out, but your dog has been barking a lot on weekdays, especially in the morning. I work from home and it carries through the wall. Could we have a quick chat about it when you have a moment?"
  - role: user
    content: |-
      That's good. Should I mention that I might complain to the landlord?
  - role: assistant
    content: |-
      I would leave that out of a first note. Your neighbour may have no idea there is a problem, and a warning tends to make people defensive. Give it a couple of weeks, and keep a simple record of the times in case you need it later.
  - role: user
    content: |-
      Fair enough. I actually like the dog. I wouldn't mind walking him sometimes.
  - role: assistant
    content: |-
      Then say so, as long as you only promise what you can keep up. Try adding: "He seems lovely and may just be lonely. I'd be happy to take him round the park at lunchtime now and then, if that would help." It turns a complaint into a problem that you can solve together.
- text: |
    Farmers in the southern valley are preparing for a second year of irrigation limits after officials reported that the region's main reservoir is only 41 percent full. The water authority announced on Thursday that agricultural allocations would be cut by a quarter from the first of May. Households will be asked to water gardens no more than twice a week.

    Winter rainfall was close to average, but unusually warm weather meant that little of it was stored as snow in the mountains. Much of the runoff was absorbed by dry ground before it reached the rivers. Forecasters said that a wet spring could ease the shortage but was unlikely to end it.

    The growers' association estimates that about nine thousand hectares will be left unplanted, mostly land normally used for tomatoes and maize. Orchard owners have fewer options, since trees that die this summer would take years to replace. Some have begun buying water from their neighbours at three times the usual price.

    Environmental groups criticised the plan for reducing the flow reserved for wetlands downstream, where thousands of migrating birds stop each autumn. The authority said that it had tried to spread the burden fairly and would review the figures every month. A public meeting will be held at the agricultural college on Wednesday evening.
- text: |
    ## Choosing a container

    The costs below are typical for a collection of `n` items.

    | Structure | Find by value | Insert | Keeps order | Good for |
    |:--|:-:|:-:|:-:|:--|
    | Dynamic array | O(n) | O(1) at the end | insertion | iteration and indexing |
    | Sorted array | O(log n) | O(n) | sorted | data that rarely changes |
    | Linked list | O(n) | O(1) at a node | insertion | frequent splicing |
    | Hash table | O(1) | O(1) | no | lookups by key |
    | Balanced tree | O(log n) | O(log n) | sorted | range queries |
    | Binary heap | O(n) | O(log n) | partial | priority queues |

    ### Notes

    - **Measure first.** For a few dozen items, a plain array often wins.
    - Hash table costs are *averages* and depend on a good hash function.
    - Call `reserve()` when the final size is known in advance.
- text: |
    The question on this appeal is whether a landlord who accepts rent after learning of a breach may nevertheless rely on that breach to end the lease. The facts are not in dispute. In March the tenant converted part of the premises into a workshop without obtaining written consent. The landlord's agent inspected the building in April and described the alterations in a report. Rent was demanded and paid in May, June and July, and no complaint was made until September.

    Counsel for the landlord submits that the demands were generated automatically and therefore reveal no intention to excuse anything. We are unable to accept that argument. The matter must be judged by how the conduct would appear to a reasonable person in the tenant's position, who cannot be expected to know how the other party organises its accounts. Knowledge acquired by an agent in the course of its duties is, for this purpose, the knowledge of the principal.

    It follows that the right to terminate was waived. Nothing in this judgment prevents the landlord from claiming damages for any loss that it can prove, or from requiring the premises to be restored at the end of the term. The appeal is dismissed, and the appellant shall pay the respondent's costs, to be assessed if not agreed.
- text: |
    Wer im Winter richtig lüftet, spart Energie und beugt Schimmel vor. Statt das Fenster stundenlang gekippt zu lassen, sollte man es mehrmals täglich für fünf Minuten ganz öffnen. So wird die feuchte Luft ausgetauscht, ohne dass Wände und Möbel auskühlen. Besonders wichtig ist das nach dem Duschen und Kochen. Große Schränke sollten außerdem nicht direkt an einer Außenwand stehen, weil sich dahinter leicht Feuchtigkeit sammelt. Ein einfaches Messgerät zeigt an, wann es wieder Zeit zum Lüften ist. Bleiben die Werte trotzdem dauerhaft hoch, kann ein Schaden am Gebäude die Ursache sein, und man sollte die Hausverwaltung informieren.
- messages:
  - role: user
    content: |-
      Is it true that summer is warmer because the Earth is closer to the Sun?
  - role: assistant
    content: |-
      No, although it is a very common idea. The Earth is actually closest to the Sun in early January, during the northern winter. Seasons come from the tilt of its axis, about 23.4 degrees. When your hemisphere leans toward the Sun, the days are longer and the light strikes the ground more directly.
  - role: user
    content: |-
      How could I show that to a seven-year-old?
  - role: assistant
    content: |-
      Take a torch into a dark room and shine it straight down on a sheet of paper. Let the child draw around the bright circle. Then tilt the torch and draw around the larger, dimmer oval. It is the same amount of light, spread more thinly, like one spoonful of jam on a much bigger slice of toast.
  - role: user
    content: |-
      Then why isn't the longest day also the hottest?
  - role: assistant
    content: |-
      Because land and especially oceans take time to warm up. For several weeks after the longest day, they still gain more heat than they lose, so the temperature keeps climbing. You can see the same delay every day: the Sun is highest around noon, but the warmest hour usually comes in the middle of the afternoon.
- text: |
    On the ninetieth day the rover stopped answering, and the engineer who had designed its wheels began sleeping in the office. There was nothing useful for her to do there. A dust storm had covered half the planet, the solar panels were dark, and the batteries would either survive the cold or they would not. Still, every morning at ten past four, when the orbiter passed over the crater, she put on her shoes and walked down the corridor to watch an empty screen.

    The cleaner started timing his round to match. He asked what it looked like, the place where the thing was stuck, and she showed him the last photograph: some stones, a low ridge, two neat tracks curving back toward the horizon.

    "Looks like where I grew up," he said. "We had a goat that went missing in a storm like that."

    "Did it come back?"

    He wrung out his mop and considered whether to tell her the truth. "A goat came back," he said.

    She laughed for the first time in three weeks, so hard that she had to sit down on the floor. That was why he saw it before she did: one short line of green characters, reporting a temperature, a voltage and entirely the wrong date.
- text: |
    # Climate settings for the greenhouse controller
    version: 3
    poll_interval_seconds: 30
    zones:
      - name: seedlings
        temperature: {day: 22.0, night: 17.5}
        humidity_percent: [65, 80]
        watering:
          times: ["06:30", "13:00", "18:15"]
          duration_seconds: 45
      - name: tomatoes
        temperature: {day: 25.0, night: 18.0}
        humidity_percent: [55, 70]
        watering:
          times: ["07:00"]
          duration_seconds: 300
          skip_if_soil_wet: true
    vents:
      open_above: 27.0
      close_when: [rain, high_wind]
    alerts:
      - condition: temperature < 5
        severity: critical
        message: Frost risk, check the heater.
      - condition: tank_level < 0.2
        severity: warning
        message: The water tank is nearly empty.
- text: |
    When a bacterium enters a cut, the first defenders to arrive do not need to have met it before. They recognise features shared by whole classes of microbes, engulf what they can, and release chemical signals that widen nearby blood vessels. The familiar redness and swelling are signs of this response rather than of the damage itself.

    A slower and more precise system develops over the following days. Fragments of the invader are carried to the lymph nodes, where they are presented to enormous numbers of white blood cells, each bearing a slightly different receptor. The few that happen to fit begin dividing rapidly. Some of their descendants produce antibodies, while others coordinate the attack or destroy infected cells. Antibody genes even mutate during this expansion, and the variants that bind most tightly are favoured, so that a miniature version of natural selection takes place inside the body.

    Once the infection has cleared, most of these cells die. A small population remains, sometimes for decades, ready to respond much faster on a second encounter. Vaccination takes advantage of this memory by supplying the fragments without the disease. The protection varies in strength and duration, partly because some pathogens change their outer proteins so quickly that last year's description no longer matches this year's suspect.
- messages:
  - role: user
    content: |-
      I take home 2,400 a month. Rent is 950, bills are 210, food is 340 and transport is 120. How long would it take to save 3,000?
  - role: assistant
    content: |-
      First add up the fixed costs:

      950 + 210 = 1,160
      1,160 + 340 = 1,500
      1,500 + 120 = 1,620

      That leaves 2,400 - 1,620 = 780 a month. If you saved all of it, you would pass 3,000 in four months, with 3,120.
  - role: user
    content: |-
      I'd like to have some kind of life, though. Say 280 for going out and clothes.
  - role: assistant
    content: |-
      That is a plan you are more likely to stick to. You would save 780 - 280 = 500 a month, and 3,000 / 500 = 6 months.
  - role: user
    content: |-
      I forgot my insurance, which is 600 once a year.
  - role: assistant
    content: |-
      Spread over twelve months, that is 50 a month, leaving 450. Since 3,000 / 450 is about 6.7, you would reach the goal in the seventh month. An automatic transfer on payday will make it easier.
- text: |
    I used to think that a good walk required a destination. I would study the map, choose a summit or a ruined tower, and spend the day measuring my progress toward it. Then I injured my knee, and for most of a year I could manage nothing more ambitious than the same flat mile around the allotments behind my house.

    At first I was bored almost to tears. By the sixth week, however, I had begun to notice things, if only in self-defence. One gardener tied up his beans with strips of an old striped shirt. A particular puddle outlasted all the others by two days. The blackbird near the compost heaps had learned to imitate a reversing lorry, and was gradually improving. None of this would have been visible on a single visit, because what I was seeing was change, and change needs something to be compared with.

    My knee is better now, and I have gone back to the hills with relief. I do not want to pretend that the injury was a gift. But I have stopped saying that I know a place merely because I have been there, and on most evenings I still go round the allotments. The shirt has nearly run out, and I am curious to see what he will use next.
- text: |
    毎朝、駅まで川沿いの道を歩いています。バスに乗れば五分で着きますが、歩くと季節の変化がよく分かります。春には桜が咲き、夏には子どもたちが水辺で遊んでいます。今朝は橋の下で白い鳥を見つけました。しばらく眺めていたら、いつもの電車に乗り遅れてしまいました。それでも、少し得をしたような気分でした。
- text: |
    Why does a bank keep only a fraction of its deposits in cash? The short answer is that on an ordinary day very few customers want their money, and new deposits roughly balance withdrawals. The bank can therefore hold assets that earn more but cannot be sold quickly, such as mortgages and loans to local businesses. Savers get convenient access to their funds, borrowers get years in which to repay, and the difference in interest covers costs and profit.

    The weakness of this arrangement is that it depends on what everyone expects everyone else to do. If depositors come to believe that others are about to withdraw, it is sensible for each of them to get there first. The bank must then sell good assets at bad prices, and the fear of failure can produce the failure itself. Notice that nobody in this story has behaved irrationally.

    Deposit insurance works by removing the reason to hurry. When people know that they will be paid regardless of their place in the queue, the queue never forms. Yet the guarantee creates a problem of its own, since insured customers have little incentive to ask whether their bank is taking foolish risks. Capital requirements and regular inspections are meant to fill that gap, by ensuring that the owners have enough of their own money at stake.
- text: |
    import heapq
    from collections import defaultdict


    class RoadMap:
        def __init__(self):
            self.roads: dict[str, list[tuple[str, float]]] = defaultdict(list)

        def connect(self, a: str, b: str, distance: float) -> None:
            if distance < 0:
                raise ValueError("distance must not be negative")
            self.roads[a].append((b, distance))
            self.roads[b].append((a, distance))

        def route(self, start: str, goal: str):
            """Return (length, stops) of the shortest route, or None."""
            queue = [(0.0, [start])]
            visited = set()
            while queue:
                length, stops = heapq.heappop(queue)
                here = stops[-1]
                if here == goal:
                    return length, stops
                if here in visited:
                    continue
                visited.add(here)
                for place, distance in self.roads[here]:
                    heapq.heappush(queue, (length + distance, stops + [place]))
            return None
- text: |
    The home side won the cup last night with a goal in the final minute of extra time, completing a recovery that had seemed impossible at the interval. Two goals down and fortunate not to be further behind, they were booed from the field by their own supporters after a first half in which they failed to produce a single shot on target.

    The match turned on a substitution. The coach withdrew a defender, sent on a nineteen-year-old winger with only four previous appearances, and told her to run at the left back until one of them fell over. Within ten minutes she had won a penalty. Her low cross then created the equaliser, bundled in at the far post as the rain began to sweep across the ground.

    The visitors, who had not conceded twice in a game all season, struck the crossbar in the ninety-eighth minute and had a late effort ruled out for offside. A shootout looked certain until their goalkeeper misjudged a corner and the captain, playing her last match before retirement, headed into an empty net.

    "I would love to say that we planned it," she said afterwards. "Honestly, I shut my eyes." The club has announced an open-top bus parade for Sunday, weather permitting, starting from the station at noon.
- messages:
  - role: user
    content: |-
      This JavaScript prints "done" before any of the files are saved. Why?

      ```js
      files.forEach(async (file) => {
        await save(file);
      });
      console.log("done");
      ```
  - role: assistant
    content: |-
      `forEach` ignores the promises returned by its callback. It starts every save and returns immediately. To save the files one after another, use an ordinary loop inside an async function:

      ```js
      for (const file of files) {
        await save(file);
      }
      console.log("done");
      ```
  - role: user
    content: |-
      They're independent, so I'd rather run them together. One failure shouldn't hide the other results.
  - role: assistant
    content: |-
      Then use `Promise.allSettled`, which waits for all of them and reports each outcome:

      ```js
      const results = await Promise.allSettled(files.map((f) => save(f)));
      const failed = results.filter((r) => r.status === "rejected");
      console.log(`done, ${failed.length} failed`);
      ```

      If there are thousands of files, process them in batches so that you do not run out of file handles.
- text: |
    Paper spread slowly, and for practical reasons. Making it required clean water, a steady supply of plant fibre or rags, and workers who knew how to lift an even sheet from a vat of pulp. The craft developed in China, passed along the trade routes of Central Asia, and flourished in the cities of the Islamic world centuries before mills became common in Europe. At each stage it was adapted to local materials and to the pens or brushes that local scribes preferred.

    Officials did not always trust it. Parchment was tougher, and some authorities insisted that important charters should continue to be written on animal skin. Merchants were less particular. Cheap sheets allowed them to keep duplicate letters, maintain detailed ledgers and direct distant partners without leaving home. Students could take notes, and ordinary families began to preserve recipes, debts and quarrels that earlier generations had simply remembered or forgotten.

    Printing multiplied the demand until rags became a strategic resource. Several states prohibited their export, and collectors went from door to door buying worn-out linen. The shortage ended only in the nineteenth century, with the adoption of wood pulp. That solution had a hidden cost: much of the new paper was acidic, and librarians today often find a five-hundred-year-old volume in better condition than a novel printed in their grandparents' childhood.
- text: |
    #include <stdbool.h>
    #include <stdint.h>

    #define RING_SIZE 256u /* must be a power of two */

    struct ring {
        uint8_t data[RING_SIZE];
        uint32_t head; /* total bytes written */
        uint32_t tail; /* total bytes read */
    };

    static inline uint32_t ring_used(const struct ring *r)
    {
        return r->head - r->tail;
    }

    bool ring_push(struct ring *r, uint8_t byte)
    {
        if (ring_used(r) == RING_SIZE)
            return false;
        r->data[r->head++ & (RING_SIZE - 1)] = byte;
        return true;
    }

    bool ring_pop(struct ring *r, uint8_t *out)
    {
        if (ring_used(r) == 0)
            return false;
        *out = r->data[r->tail++ & (RING_SIZE - 1)];
        return true;
    }
- text: |
    A prefeitura anunciou que a antiga estação ferroviária será transformada em uma escola de música. O prédio, fechado há mais de vinte anos, terá salas de aula, um pequeno auditório e uma oficina para o conserto de instrumentos. As obras devem começar em março e durar cerca de dezoito meses. Segundo os responsáveis pelo projeto, a fachada e o relógio da plataforma serão preservados. Os moradores receberam bem a notícia, mas pediram mais iluminação nas ruas próximas e uma linha de ônibus que funcione à noite. As aulas serão gratuitas para crianças e adolescentes, e não será necessário ter experiência para fazer a inscrição.
- text: |
    Before you paint a room, spend an afternoon on the parts that nobody will see. Move the furniture into the middle, cover it, and wash the walls with a mild detergent, paying special attention to the areas around switches and door handles. Paint will not stick to grease. Fill small holes, allow the filler to harden, and sand it level. A lamp held close to the wall will reveal bumps that daylight conceals.

    To estimate how much to buy, multiply the distance around the room by its height, subtract the doors and windows, and divide by the coverage printed on the tin. Double the result for two coats. If you need several tins of one colour, mix them together in a bucket, since batches can differ slightly.

    Work from the top down, with a window open. Begin with the ceiling, then brush a narrow band around the edges of one wall and roll the middle while that band is still wet. Resist the temptation to go back over a patch that has started to dry; it will look uneven for an hour whatever you do, and touching it makes the marks permanent. Peel away the masking tape before the last coat has fully set. Finally, save a little paint in a labelled jar, because sooner or later somebody will carry a chair through the room carelessly.
- messages:
  - role: user
    content: |-
      I have an interview on Friday and I'm dreading the question about the two-year gap in my employment. I was caring for my father.
  - role: assistant
    content: |-
      That is an understandable reason, and you do not owe anyone the medical details. A short answer works best: "I took two years away to care for a family member. I'm now able to return full time, and this role appealed to me because..." Then move on to the job.
  - role: user
    content: |-
      I'm worried they'll think my skills are out of date. I work in bookkeeping.
  - role: assistant
    content: |-
      Address it before they ask. Spend an hour or two reading about changes to the reporting rules and trying the current version of the software named in the advertisement. Being able to mention one specific change is more convincing than saying that you learn quickly.
  - role: user
    content: |-
      And if I freeze in the middle of an answer?
  - role: assistant
    content: |-
      Take a breath and say, "Let me think about that for a second." A pause feels much longer to you than it does to them. Prepare three real examples, such as an error you caught, a deadline you met and a difficult client you helped, and practise them aloud. Most questions can be answered with one of the three.
- text: |
    We examined whether strips of wildflowers along field margins increase the pollination of neighbouring crops. Twenty-four apple orchards were paired by size, soil type and distance from woodland, and one member of each pair was randomly assigned to be sown with a mixture of native perennials. Insect visits were recorded along fixed transects during three consecutive flowering seasons, by observers following a common protocol.

    No difference was detected in the first year. By the third, wild bees were 34 percent more abundant in treated orchards, and the proportion of blossoms setting fruit had risen modestly. The effect declined with distance from the margin and was indistinguishable from zero beyond sixty metres. Visits by managed honeybees did not change. Benefits were greatest in landscapes that contained little other natural habitat, which is consistent with the hypothesis that food supply limits local populations.

    Several limitations should be noted. Observers could not be kept unaware of the treatment, a late frost reduced yields at five sites, and our design cannot distinguish an increase in the number of insects from a redistribution of those already present. Longer studies that include nest counts would help to resolve this question. Nevertheless, the results suggest that growers should evaluate such plantings over several years, and that a number of narrow strips may be more useful than a single large meadow.
- text: |
    CREATE TABLE readings (
        station_id  INTEGER NOT NULL REFERENCES stations (id),
        taken_at    TIMESTAMP NOT NULL,
        celsius     NUMERIC(4, 1),
        rainfall_mm NUMERIC(5, 1) DEFAULT 0 CHECK (rainfall_mm >= 0),
        PRIMARY KEY (station_id, taken_at)
    );

    -- Daily means with a rolling weekly total of rain
    WITH daily AS (
        SELECT station_id,
               CAST(taken_at AS DATE) AS day,
               AVG(celsius) AS mean_celsius,
               SUM(rainfall_mm) AS rain
        FROM readings
        GROUP BY station_id, CAST(taken_at AS DATE)
    )
    SELECT station_id, day, ROUND(mean_celsius, 1) AS mean_celsius,
           SUM(rain) OVER (
               PARTITION BY station_id ORDER BY day
               ROWS BETWEEN 6 PRECEDING AND CURRENT ROW
           ) AS weekly_rain
    FROM daily
    ORDER BY station_id, day;
- text: |
    Can one perfect square be exactly twice another? Suppose that there were two positive whole numbers, a and b, with a squared equal to twice b squared. Among all such pairs, choose the one in which a is smallest. Since the square of an odd number is odd, a must be even, so we may write it as twice some number c. Substituting and dividing by two, we find that b squared equals twice c squared. But now b and c form another pair of the same kind, and b is smaller than a. This contradicts our choice, and so no pair exists.

    The argument shows that the diagonal of a square cannot be expressed as a fraction of its side. What is remarkable is how little it needs. We did not measure anything or try any examples, and no amount of measuring could have settled the matter, because fractions come as close to the true length as we please. A carpenter who uses ninety-nine seventieths will never notice the error.

    Students often find this style of proof uncomfortable, since it asks them to reason carefully about something that turns out not to exist. It may help to think of a detective checking an alibi: accept the story for the moment, follow its consequences, and wait for it to put the same person in two places at once.
- text: |
    गाँव में पहली बारिश होते ही किसान खेतों की ओर निकल पड़ते हैं। बच्चे गलियों में कागज़ की नाव चलाते हैं और घरों में गरम चाय बनती है। इस साल बारिश देर से आई, इसलिए सब लोग परेशान थे। अब तालाब भर गया है और अच्छी फसल की उम्मीद है।
- messages:
  - role: user
    content: |-
      What's the difference between "I lived here for five years" and "I have lived here for five years"? English is my third language.
  - role: assistant
    content: |-
      The first describes a period that has finished, so the listener will assume that you moved away. The second describes a period that began in the past and continues now: you still live here.
  - role: user
    content: |-
      So can I say "I have moved here in 2019"?
  - role: assistant
    content: |-
      Almost. When you name a finished time, such as "in 2019" or "last week", use the simple past: "I moved here in 2019." To connect that date to the present, use "since": "I have lived here since 2019."
  - role: user
    content: |-
      Let me try. "I have known my best friend since ten years. We met at university."
  - role: assistant
    content: |-
      The tenses are both right. Just change "since" to "for", because ten years is a length of time rather than a starting point: "I have known my best friend for ten years." Here is one more to practise. Fill in the gaps: "She ___ (work) at the hospital since March, but before that she ___ (teach) biology."
  - role: user
    content: |-
      "Has worked" and "taught"?
  - role: assistant
    content: |-
      Both correct, including the irregular verb. Well done.
- text: |
    There was once a heron who was appointed judge of the marsh, chiefly because she stood so still that everyone assumed she was thinking. The first case brought before her concerned an otter and a beaver. The beaver had built a dam, the dam had made a pond, and the pond had filled with fish, which the otter was eating.

    "I did all the work," said the beaver, "and he gets all the dinners."

    "You don't even like fish," said the otter.

    The heron, who had been watching a frog and had missed most of this, said nothing. The silence grew long. The beaver, feeling that he had been found petty, admitted that the otter had twice warned him about wolves. The heron shifted her weight to the other leg. The otter, alarmed, confessed that he had been sliding down the dam and had probably caused the leak, and offered to help with the mud. By sunset they had agreed on everything, and they went home together, marvelling at the wisdom of the court.

    Her reputation spread to the farthest reeds, and for many years there was peace. It ended on the day that she came to believe in it herself, cleared her long throat, and began to give advice.
- text: |
    import argparse
    import csv
    import statistics
    from pathlib import Path


    def read_column(path, name):
        with path.open(newline="", encoding="utf-8") as stream:
            for number, row in enumerate(csv.DictReader(stream), start=2):
                try:
                    yield float(row[name])
                except ValueError:
                    print(f"line {number}: skipping {row[name]!r}")


    def main():
        parser = argparse.ArgumentParser(description="Summarise one numeric column.")
        parser.add_argument("path", type=Path)
        parser.add_argument("--column", default="amount")
        args = parser.parse_args()

        values = list(read_column(args.path, args.column))
        if len(values) < 2:
            parser.error("at least two values are needed")
        print(f"median: {statistics.median(values):.2f}")
        print(f"spread: {statistics.stdev(values):.2f}")


    if __name__ == "__main__":
        main()
- text: |
    Thank you for your letter of 14 June about the dining table delivered to your home last month. I am sorry that it arrived with a cracked leg, and sorrier still that you had to telephone us three times before anyone took responsibility. I have listened to those calls, and you were a good deal more patient than we deserved.

    The damage appears to have occurred when the carton was stored upright at our depot, contrary to the instructions printed on it. Your first report was then recorded under the wrong order number, which explains why the colleagues you spoke to later could find no trace of it. Neither mistake was yours, and you should not have been asked to provide the photographs again.

    We can deliver a replacement on any weekday from the 24th onward, assemble it, and remove the damaged table at the same time. Alternatively, you may cancel the purchase for a full refund, which would reach your account within five working days. In either case we have already returned the delivery charge. Please let me know which you prefer, using the enclosed envelope or the direct number at the top of this page. Your two-year guarantee will run from the date on which you receive the replacement, and your statutory rights are unaffected.
- text: |
    The new production at the old corn exchange is performed on a nearly bare stage, with six chairs, a trunk and a single hanging bulb. For the first twenty minutes this seems like a matter of budget. Then the youngest of the three sisters opens the trunk, the bulb begins to sway, and we are unmistakably at sea. It is the first of many moments at which the director trusts the audience to do half of the work, and the audience is visibly grateful.

    The play follows a family returning to sell a house that none of them has visited in thirty years. Its first act is very funny, built from interruptions and the small, accurate cruelties of people who once shared a bathroom. The second is less assured. A secret is revealed that most spectators will have guessed before the interval, and characters who had been so good at avoiding the subject suddenly explain their feelings in complete paragraphs.

    What rescues the evening is the acting, particularly that of the eldest sister, who can make the folding of a tablecloth look like a declaration of war. The music, supplied by one cellist seated in the gallery, knows when to stop. At two hours and forty minutes the piece could afford to lose a scene or two, but I have been thinking about its last image all week.
- messages:
  - role: user
    content: |-
      If I roll two dice, what is the chance of getting at least one six? I think it's 1/6 + 1/6 = 1/3.
  - role: assistant
    content: |-
      That is close, but it counts the double six twice. It is easier to find the chance of getting no six at all. Each die misses with probability 5/6, so both miss with probability 5/6 × 5/6 = 25/36. The answer is 1 - 25/36 = **11/36**, or about 30.6%.
  - role: user
    content: |-
      How many dice would I need for better than even odds?
  - role: assistant
    content: |-
      Keep multiplying until the chance of no six drops below one half:

      - Three dice: 125/216, about 0.579
      - Four dice: 625/1296, about 0.482

      With four dice, the chance of at least one six is 1 - 0.482 = 0.518, so four is enough.
  - role: user
    content: |-
      And if I've already rolled five times without one, is a six more likely next time?
  - role: assistant
    content: |-
      No. Assuming that the die is fair, the next roll is still 1/6. The earlier results have no influence on it. A long run without a six is unlikely before you begin, but the part that has already happened is no longer uncertain.
- text: |
    Per preparare un buon sugo di pomodoro servono pochi ingredienti e un po' di pazienza. Si scalda l'olio con uno spicchio d'aglio, senza lasciarlo bruciare, poi si aggiungono i pomodori schiacciati e un pizzico di sale. La fiamma deve restare bassa per almeno mezz'ora. Nel frattempo si cuoce la pasta, ricordandosi di conservare un mestolo della sua acqua, che aiuterà a legare il condimento. Il basilico va messo soltanto alla fine, perché il calore ne rovina il profumo. In famiglia discutiamo da anni se sia giusto aggiungere dello zucchero: nessuno ha mai cambiato idea, ma nessuno ha mai lasciato qualcosa nel piatto.
- text: |
    #[derive(Debug, Clone, PartialEq)]
    pub enum Expr {
        Number(f64),
        Negate(Box<Expr>),
        Add(Box<Expr>, Box<Expr>),
        Divide(Box<Expr>, Box<Expr>),
    }

    #[derive(Debug, PartialEq)]
    pub struct DivisionByZero;

    impl Expr {
        pub fn value(&self) -> Result<f64, DivisionByZero> {
            match self {
                Expr::Number(n) => Ok(*n),
                Expr::Negate(inner) => Ok(-inner.value()?),
                Expr::Add(left, right) => Ok(left.value()? + right.value()?),
                Expr::Divide(left, right) => {
                    let divisor = right.value()?;
                    if divisor == 0.0 {
                        return Err(DivisionByZero);
                    }
                    Ok(left.value()? / divisor)
                }
            }
        }
    }
- text: |
    A message sent across a computer network is not delivered in one piece. It is divided into small packets, each labelled with its destination and its position in the sequence, and these are passed from router to router like parcels between sorting offices. No single router knows the whole journey. It knows only which of its neighbours is a sensible next step, and if too many packets arrive at once it simply throws some away.

    Reliability is added at the two ends. The receiver acknowledges what has arrived, and the sender repeats anything that goes unacknowledged for too long. Lost packets also serve as a signal. Taking them as evidence of congestion, the sender sharply reduces its rate and then cautiously increases it again. Millions of computers following this rule share the available capacity tolerably well without any central coordinator.

    Not every application wants such diligence. In a live conversation, a syllable that arrives two seconds late is worse than one that never arrives, so voice software usually conceals the gap and carries on. This illustrates the difference between bandwidth, which is how much can be carried each second, and latency, which is how long each piece takes to arrive. A van full of hard drives has magnificent bandwidth, but you would not want to hold a conversation through one.
- text: |
    Languages change in ways that their speakers rarely notice at the time. A phrase that once described physical movement, such as going to do something, comes to express the future, and is then worn down in rapid speech until its origin is barely audible. Words for body parts turn into prepositions. Emphatic expressions lose their force through overuse and have to be replaced, which is why every generation seems to need a new way of saying that something is very good.

    Sounds shift too, and with surprising regularity. When a consonant changes, it tends to change in every word where it occurs in the same surroundings. This allows scholars to compare related languages, identify systematic correspondences and reconstruct parts of an ancestor that was never written down. Borrowed words often betray themselves by failing to follow the pattern, having arrived after the change was complete.

    Complaints about decline are about as old as writing, but there is no evidence that any community has ever talked its way into being unable to communicate. Distinctions lost in one part of the grammar are rebuilt in another. Spelling, meanwhile, usually lags centuries behind, preserving letters that nobody has pronounced for generations. Children who struggle with the silent beginning of knee or knife are, without being consulted, taking a course in medieval history.
- messages:
  - role: user
    content: |-
      I made two commits on the main branch by mistake. They should be on a new branch. I haven't pushed anything yet.
  - role: assistant
    content: |-
      That is easy to fix. Check with `git status` that you have no uncommitted changes, and then run:

      ```sh
      git branch my-feature
      git reset --keep HEAD~2
      git switch my-feature
      ```

      The first command creates a branch at your latest commit. The second moves main back by two commits, and the third takes you to the new branch.
  - role: user
    content: |-
      The reset makes me nervous. Doesn't it delete my work?
  - role: assistant
    content: |-
      A branch is only a label pointing to a commit. Since `my-feature` still points to your work, moving the other label loses nothing. The `--keep` option also stops rather than overwriting local edits. You can confirm the result with `git log --oneline --graph --all`.
  - role: user
    content: |-
      What would be different if I had pushed?
  - role: assistant
    content: |-
      Other people might already have built on those commits, so you would normally leave the history alone and use `git revert`. That adds new commits which undo the changes, and everyone can pull them in the usual way.
- text: |
    const form = document.querySelector("#new-task");
    const list = document.querySelector("#tasks");
    const tasks = JSON.parse(localStorage.getItem("tasks") ?? "[]");

    function render() {
      const items = tasks.map((task) => {
        const item = document.createElement("li");
        item.textContent = task.title;
        item.classList.toggle("done", task.done);
        item.addEventListener("click", () => {
          task.done = !task.done;
          render();
        });
        return item;
      });
      list.replaceChildren(...items);
      localStorage.setItem("tasks", JSON.stringify(tasks));
    }

    form.addEventListener("submit", (event) => {
      event.preventDefault();
      const title = new FormData(form).get("title").trim();
      if (title) tasks.push({ title, done: false });
      form.reset();
      render();
    });

    render();
- text: |
    The rocks exposed in a sea cliff can be read from the bottom upward, like a diary kept in a pile. A band of coarse sandstone with sloping layers may record the channel of a river. The dark shale above it suggests deeper, quieter water, where fine mud had time to settle, and a thin seam of coal marks a swamp that flourished between one flood and the next. When the sequence repeats a dozen times, the geologist begins to suspect that sea level was rising and falling in a regular cycle.

    The diary has missing pages, however. Sediment accumulates only in certain places, and erosion can remove millions of years of it without leaving more than an uneven line. A single storm may deposit more material than the preceding century. Thickness is therefore a poor measure of time, and for actual dates researchers look for layers of volcanic ash. These contain tiny crystals that trapped uranium as they formed but excluded lead. Since one element decays into the other at a known rate, the ratio between them reveals how long ago the eruption occurred. Fossils found between two such layers can then be used to estimate the age of rocks on another continent, where no convenient volcano happened to be active.
- text: |
    지난 주말에 가족과 함께 가까운 산에 올랐다. 아침에는 안개가 짙어서 앞이 잘 보이지 않았지만, 정상에 도착하자 하늘이 맑게 개었다. 우리는 바위에 앉아 김밥을 나누어 먹었다. 내려오는 길에는 다리가 아팠지만 다음 달에 또 오기로 약속했다.
- text: |
    The piano would not go up the stairs. The two movers had known this from the moment they saw the landing, but the old man was so hopeful that they tried it three different ways before telling him. He nodded, paid them in full, and asked them to leave it in the entrance hall until he had thought of something.

    It stayed there through the summer. The residents' committee sent a letter, and then a firmer letter. Parcels were left on the lid. In the evenings, when he supposed that everyone was at dinner, he came down in his slippers and played very softly, mostly waltzes, stopping whenever he heard the lift.

    He did not know that the stairwell carried sound like a chimney. On the fourth floor a nurse began leaving her door ajar. On the sixth, a baby who had resisted every other method fell asleep at a quarter past seven for nine nights running. When the committee met in September, the removal of the obstruction was the third item on the agenda, after the gutters. The chairwoman read it out and looked around the room. Everybody was studying the carpet. After a while she wrote something down, and the following week a man came to tune it, and the bill was entered under general maintenance.
- messages:
  - role: user
    content: |-
      We're planning our first overnight hike, with two children aged eight and eleven. How far should we go?
  - role: assistant
    content: |-
      Less far than you would on a day walk, since everyone will be carrying more. Five to eight kilometres each way with little climbing is plenty. Choose a campsite near water, and aim to arrive at least two hours before dark.
  - role: user
    content: |-
      What do beginners usually forget?
  - role: assistant
    content: |-
      Warmth at night is the big one. The ground draws away a lot of heat, so each person needs an insulating mat as well as a sleeping bag. Bring dry socks, a headlamp each, a way to treat drinking water, a small first-aid kit and more snacks than seems reasonable. Put the tent up once at home, and tell someone your route and when you expect to return.
  - role: user
    content: |-
      The younger one tends to give up when she's bored. Any tricks?
  - role: assistant
    content: |-
      Give her a real job, such as spotting the trail markers or choosing where to stop for lunch. Talk about the next landmark instead of the total distance, and keep her pack very light. If the weather turns or everyone is miserable, go home early without treating it as a failure. The main aim of a first trip is that they want to go on a second.
- text: |
    #!/usr/bin/env bash
    # Archive a folder under today's date and record its checksum.
    set -euo pipefail

    if [[ $# -ne 2 ]]; then
        echo "usage: $0 SOURCE DESTINATION" >&2
        exit 2
    fi

    source_dir=$1
    destination=$2
    archive="$destination/$(basename "$source_dir")-$(date +%F).tar.gz"

    if [[ -e $archive ]]; then
        echo "already exists: $archive" >&2
        exit 1
    fi

    mkdir -p "$destination"
    tar -czf "$archive.partial" --exclude='*.tmp' -C "$source_dir" .
    gzip --test < "$archive.partial"
    mv "$archive.partial" "$archive"
    sha256sum "$archive" >> "$destination/checksums.txt"
    echo "wrote $archive ($(du -h "$archive" | cut -f1))"
- text: |
    Nurses at three regional hospitals will move to a new shift system in January, following a six-month trial that managers say reduced both sickness absence and spending on temporary staff. Under the scheme, employees choose most of their own hours eight weeks in advance, and supervisors intervene only to fill the remaining gaps.

    Figures released on Monday show that resignations on the participating wards fell by almost a third. Waiting times were unchanged. An independent review described the findings as encouraging but cautioned that the wards had volunteered for the experiment and might not be typical. It also found that junior staff were more likely to end up working weekends, apparently because they were reluctant to compete with senior colleagues for popular slots.

    The main nursing union has supported the change on condition that the order of choosing rotates each month. Its regional secretary said that flexibility was welcome but was no substitute for recruitment, pointing out that more than two hundred posts remain vacant. The health board expects to spend the first year's savings on additional training places and on keeping the staff canteen open overnight, a request that has topped its annual employee survey for five years. A decision on extending the system to laboratory workers is due in the summer.
- text: |
    A map of the whole world must lie about something. The surface of a sphere cannot be flattened without stretching or tearing, as anyone who has tried to press an orange peel onto a table will know. The mapmaker's task is to decide which kind of error will do the least harm to the person using the result.

    For sailors, the priority was direction. A chart on which a constant compass bearing appears as a straight line is enormously convenient, but achieving this means enlarging everything toward the poles, until Greenland looks as big as Africa, which is really about fourteen times its size. Someone comparing forests or populations needs areas to be correct and must put up with distorted shapes. A radio operator may prefer a circular map showing true distances from a single point, even though the far side of the planet is smeared around the rim.

    Atlases generally settle for a compromise in which nothing is exactly right and nothing is grotesquely wrong. Trouble arises mainly when a picture designed for one purpose becomes so familiar that people mistake it for the thing itself. The simplest remedy is a globe and a piece of string. Stretch the string between two distant cities, and the strange northern curve of a long flight turns out to have been the straight route all along.
